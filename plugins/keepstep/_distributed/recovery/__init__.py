"""What the ranks do when one of them fails, while the others may be blocked in a collective.

There are two ways out, and both begin by closing each rank's `gate`, so that its next collective raises.

If the failure is inside an attempt, the ranks abandon it (`abandoning`). They work out which collectives only
some of them have issued (`drain_plan`), and the others issue those with zeros (`dummies`). That releases
everyone and leaves the process groups usable, so the attempt can be made again.

Any other failure ends the run (`abort`), and so does a rank that has died (`deaths`). Every rank raises the
same error. The groups are aborted unless all ranks have stopped at the same collective. A rank that even that
does not release exits (`last_resort`).
"""

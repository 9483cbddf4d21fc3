"""All that keepstep knows of torch's c10d, private names included. No policy is decided in here.

`interceptor` puts a kernel on each of the `operators`. That kernel describes the collective (`calls`), asks
the gate of `recovery` whether it may start, and writes it to the `log`. `groups` finds and aborts the job's
process groups, and `stores` its store. A `link` is keepstep's own connection to one other rank.
"""

"""How ranks reach each other on the host. Neither way waits for a device or uses the job's process groups.

Votes travel along the `tree`, whose edges are gloo links that `linking` sets up. They are fast, but need
every rank's main thread. After a fault a main thread may be blocked, so ranks then write to each other's
`mailbox`, which a listener thread reads from the c10d store.
"""

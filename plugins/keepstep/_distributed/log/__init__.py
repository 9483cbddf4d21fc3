"""The record of the collectives that each rank has issued. Nothing in here blocks or refuses a collective.

`collectives` has the values that describe a collective, and `collective_log` keeps them for one rank, with a
count and a running hash for each process group. Every vote adds up the ranks' hashes. If the sum is not 0,
`mismatches` finds out where they differ. After a fault, ranks compare their logs in the forms of `progress`.
A rank that cannot answer then is still read, through its `journal`.
"""

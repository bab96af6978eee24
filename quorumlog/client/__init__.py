"""The Python client.

`Client` and `AsyncClient` are thin wrappers around one `Core`, which runs on an event loop: a background thread's for
the first, and the caller's for the second. `writing` appends, `reading` reads and `groups` consumes, and all three send
their requests through `routing`. The rest of Quorumlog uses the public methods and `internal`.
"""

"""`cluster force-recover`: the broker that gets the request directs it, and every surviving broker takes part."""

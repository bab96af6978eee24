"""`cluster force-recover`: the broker that is asked directs it, and every survivor does its part."""

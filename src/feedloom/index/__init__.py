"""The in-memory read model of each process: the catalogue, baskets, event counters and neighbour lists, as arrays."""

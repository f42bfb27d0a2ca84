"""From a program on whole arrays to the one that each device runs on its shards."""

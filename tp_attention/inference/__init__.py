"""`ShardedCache`, its file, and the runner that replays its decode steps."""

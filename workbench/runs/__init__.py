"""The run directory, and the processes that train in it and steer it."""

"""Reading a compiled program: its collectives, arithmetic, memory and predicted time."""

"""What can be known before a job starts: conflicting settings, the parallel layout, memory and time."""

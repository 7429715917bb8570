"""The files that Firebrick writes, and the runs of bytes that they are read into."""

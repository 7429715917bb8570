"""The machine below the runtime: its operating system, its threads and IREE."""

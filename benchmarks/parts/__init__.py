"""What is measured. Each part turns one workload into one row of results."""

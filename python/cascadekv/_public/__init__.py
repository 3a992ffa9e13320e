"""The public calls that torch can trace. Each decides once whether it runs now, or as a torch operator."""

"""What every stage trains with: the loop, the team of processes and the recipes."""

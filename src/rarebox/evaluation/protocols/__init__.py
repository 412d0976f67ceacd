"""The few-shot benchmarks: each reads its standard files and gives the tasks that the paper runs."""

"""MiniGrid: which tasks can run, and the engines that step them."""

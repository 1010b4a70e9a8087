"""Many runs: sweeps, statistics and figures."""

"""Where code runs: the backend, the devices, the precision and the hosts."""

"""Hardware support: device discovery, sharding, multi-host runs, numeric precision, memory and XLA options."""

"""A node with cgroup v2 and the systemd cgroup driver, in a qemu guest."""

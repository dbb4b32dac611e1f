"""One package for each maker of cards. Each implements `agent.model.vendor.Vendor` in its vendor.py."""

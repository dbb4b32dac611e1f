"""One package for each maker of cards, and one for simulated cards."""

"""The strategies, which rank the cards and nodes that fit."""

"""Scheduling: chooses a node and cards for each intent, and keeps the ledger."""

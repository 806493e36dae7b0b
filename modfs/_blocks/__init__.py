"""The RAM and disk tiers: one budget, and one fetch for all who want the same bytes."""

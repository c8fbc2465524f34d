"""Decides which items a user may be shown: eligibility, exposure, and top-k selection of eligible items."""

"""What every family shares: op definition, routing, planning, settings and the launcher."""

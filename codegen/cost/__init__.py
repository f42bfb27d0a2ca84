"""What programs cost: counts that hold on any machine, and times on one target."""

"""What a segment is on each device."""

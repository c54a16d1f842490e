"""What to read: `Source`, `Mix`, and the views that select, rename and concatenate samples."""

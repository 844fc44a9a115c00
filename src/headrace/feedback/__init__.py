"""Dense feedback: is it right (check), where does the time go (trace), and which way is better (bench)."""

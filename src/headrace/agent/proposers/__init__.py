"""Proposers choose the next change to try. They submit it to an OptimizationRun, and only its judge can accept it."""

"""`headrace bench`: which way is better, and when?"""

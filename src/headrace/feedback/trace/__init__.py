"""`headrace trace`: where does the time go?"""

"""`headrace check`: is it right?"""

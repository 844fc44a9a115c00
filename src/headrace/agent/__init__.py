"""The Infra Agent: proposers suggest changes, a judge that they cannot edit rules, and a record keeps it all."""

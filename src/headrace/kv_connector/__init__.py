"""KV connectors that one process needs. scheduler/kv_connector.py has the interface, and cluster/ the remote one."""

"""Worker processes on one host.

The agent, which for a local run lives in the driver, starts a template process. The template does
the heavy imports and forks the workers, and each worker talks straight to the agent.
"""

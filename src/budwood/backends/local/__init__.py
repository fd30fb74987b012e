"""Worker processes on one host.

The agent, which for a local run lives in the driver, starts a fork server. The fork server does
the heavy imports once and forks the workers, and each worker talks straight to the agent.

    agent ──starts──▶ fork server ──forks──▶ workers
      ▲                                         │
      └────────── one channel for each ─────────┘
"""

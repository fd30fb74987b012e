"""The process that holds a run: it joins the core to the record, a backend and the user."""

"""The process that holds a run: it joins the core to the record, a back end and the user."""

"""Workers on Ray: the session, the embedded Ray, actors and placement groups. `compat` holds Ray's private names."""

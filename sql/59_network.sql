-- The hosts that an agent may reach.

CREATE FUNCTION check_host(_host text) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    IF _host !~ '^(\*\.)?[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?(:[0-9]{1,5})?$' THEN
        PERFORM bad_input(format('"%s" is not a host', left(_host, 100)), 'Write it as example.com or example.com:8080.');
    END IF;
END $$;

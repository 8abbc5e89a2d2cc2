-- What every topic's tables share.
--
-- No table has a foreign key. An uncommitted child row would block the workers, so the functions keep
-- references whole instead. Roles are stored by name, so that a dump restores. The owner of a built-in is ''.

-- One counter orders agents, tasks and stop requests against each other.
CREATE SEQUENCE ticks;

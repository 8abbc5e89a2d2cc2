-- The images that an agent may run.

CREATE FUNCTION may_run_image(_caller caller, _image text) RETURNS boolean
LANGUAGE sql STABLE
RETURN _image IN (spec_defaults() ->> 'image', (definition_of_run((_caller).run_id)).spec ->> 'image');

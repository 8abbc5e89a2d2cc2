# Expands each function that is declared with LANGUAGE entry, and copies the rest (sql/README.md, "Entries").

function fail(problem) {
    print "entries.awk: " problem ":\n" declaration > "/dev/stderr"
    exit 1
}

function expand(    text, name, result, count, arguments, i, argument, type, types, passed, given, call) {
    text = declaration
    gsub(/'[^']*'/, "''", text)
    gsub(/[ \n]+/, " ", text)
    if (text !~ /^CREATE FUNCTION (agents\.|as_caller_)[a-z0-9_]+\([^()]*\) RETURNS /) fail("an entry is agents.NAME(NAME TYPE = DEFAULT, ...) RETURNS TYPE")
    name = text; sub(/^CREATE FUNCTION (agents\.|as_caller_)/, "", name); sub(/\(.*/, "", name)
    result = text; sub(/^[^)]*\) RETURNS /, "", result); sub(/ $/, "", result)
    sub(/^[^(]*\(/, "", text); sub(/\).*/, "", text)

    count = split(text, arguments, /, /)
    for (i = 1; i <= count; i++) {
        argument = arguments[i]; sub(/ .*/, "", argument)
        type = arguments[i]; sub(/^[^ ]* /, "", type); sub(/ = .*/, "", type)
        types = types ", " type
        passed = passed ", $" (i + 2)
        given = given ", " ((name, argument) in prepared ? "prepare_" name "($" i ")" : "$" i)
    }

    call = "agents_private." name "(identify($1, $2)" passed ")"
    print "CREATE FUNCTION enter_" name "(invoker, name[]" types ") RETURNS " result
    print "LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET standard_conforming_strings = on"
    print "SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$"
    print "BEGIN"
    print "    " (result ~ /^(SETOF|TABLE) / ? "RETURN QUERY SELECT * FROM " : result == "void" ? "PERFORM " : "RETURN ") call ";"
    print "END $$;\n"

    # current_user has the collation "C", which would spread to every argument, and which the indexes do not have.
    call = "enter_" name "(current_user COLLATE \"default\", current_schemas(false)" given ")"
    print declaration "LANGUAGE sql " (result ~ /^(SETOF|TABLE) / ? "BEGIN ATOMIC SELECT * FROM " call "; END;" : "RETURN " call ";")
}

/^CREATE FUNCTION prepare_[a-z0-9_]+\(/ {
    split(substr($0, length("CREATE FUNCTION prepare_") + 1), words, /[( ]/)
    prepared[words[1], words[2]]
}

$0 == "LANGUAGE entry;" { expand(); declaration = ""; next }
/^CREATE FUNCTION (agents\.|as_caller_)/ || declaration != "" && /^( |RETURNS )/ { declaration = declaration $0 "\n"; next }
{ printf "%s", declaration; declaration = ""; print }

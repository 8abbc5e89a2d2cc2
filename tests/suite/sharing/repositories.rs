//! A git repository goes into a volume without its secrets, and an agent's changes come back as a patch.

use pg_agents_tests::manual::blocks;
use pg_agents_tests::{Backend, Postgres, uuid};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::folders::as_alice;
use super::volume;
use crate::teams::actor::assert_says;

/// Runs a script that must succeed, and returns its two streams.
async fn sh(db: &Postgres, home: &TempDir, script: &str) -> (String, String) {
    let script = format!(
        "export HOME=$PWD GIT_{{AUTHOR,COMMITTER}}_NAME=test GIT_{{AUTHOR,COMMITTER}}_EMAIL=test@example.com\n{script}"
    );
    let (is_done, out, err) = as_alice(db, home.path(), &["bash", "-eo", "pipefail", "-c", &script]).await;
    assert!(is_done, "{script}\n{out}\n{err}");
    (out, err)
}

const WORKING_FOLDER: &str = r#"
    git config --global core.excludesFile ~/excludes; echo '*.swp' >excludes
    git init -q repo; cd repo; mkdir -p build/deep src/gen docs
    printf '\xef\xbb\xbf*.log\r\n!keep.log\r\n/build/\r\n*.{c,h}\r\n' >.gitignore; echo gen/ >src/.gitignore
    echo private >>.git/info/exclude
    touch keep.log tracked.log src/a.c docs/gen .env.example
    for file in a.log src/b.log build/out build/deep/{one,two} src/gen/x private a.swp .env src/.env.local; do
        echo hunter2 >$file
    done
    git add -f tracked.log; git commit -qm first; mkfifo pipe
    git init -q inner; echo '*.o' >inner/.gitignore; touch inner/own.log; echo hunter2 >inner/a.o
    git remote add origin https://alice:hunter2@example.com/a.git
    git remote add mirror ssh://git@example.com/a.git
    git -C inner remote add origin https://hunter2@example.com/b.git
    git config http.https://example.com/.extraHeader 'Authorization: Bearer hunter2'
    git config url.https://hunter2@example.com/.insteadOf https://example.com/
    git config credential.helper '!echo password=hunter2'
    echo '# url = https://example.com/?token=hunter2' >>.git/config
    GIT_REFLOG_ACTION='pull https://hunter2@example.com/a.git' git commit -qm second --allow-empty"#;

#[tokio::test]
async fn what_git_ignores_and_secrets_stay_behind_unless_they_are_asked_for() {
    let db = Postgres::start().await;
    let (alice, home) = (db.owner("alice").await, TempDir::new().unwrap());
    let sh = async |script: &str| sh(&db, &home, script).await;
    let files = async |id: &str, condition: &str| {
        let sql = format!("SELECT path FROM read_files($1) WHERE kind = 'file' AND {condition}");
        alice.column(&sql, &[&id.trim()]).await
    };
    const OWN: &str = r"path !~ '\.git/'";
    const SECRET: &str = "position('hunter2' IN content) > 0";
    sh(WORKING_FOLDER).await;

    let (printed, told) = sh("pg-agents volume put repo --json").await;
    let put: Value = serde_json::from_str(&printed).unwrap();
    let id = put["id"].as_str().unwrap();
    assert_eq!(files(id, SECRET).await, json!([]));
    #[rustfmt::skip]
    let kept = json!([
        ".env.example", ".gitignore", "docs/gen", "inner/.gitignore", "inner/own.log", "keep.log", "src/.gitignore",
        "src/a.c", "tracked.log",
    ]);
    assert_eq!(files(id, OWN).await, kept);
    for words in
        ["a.log, a.swp, build/, inner/a.o", ".env, src/.env.local", ".git/config", "pipe", "--include"]
    {
        assert_says(&told, words);
    }
    assert_eq!(put["left_out"]["src/gen/"], "ignored");
    let all = sh("pg-agents volume put repo --include .").await.0;
    assert_eq!(files(&all, SECRET).await.as_array().unwrap().len(), 15);
    let copy = format!(
        "pg-agents volume get {id} copy; cd copy; git log --format=%s; git remote get-url origin; git remote get-url mirror"
    );
    assert_eq!(sh(&copy).await.0, "second\nfirst\nhttps://example.com/a.git\nssh://git@example.com/a.git\n");
    assert_says(
        sh(&format!("pg-agents volume get {id} repo; cat repo/.git/config")).await.0,
        "alice:hunter2",
    );

    let part = sh("pg-agents volume put repo/src").await.0;
    assert_eq!(files(&part, OWN).await, json!([".gitignore", "a.c"]), "the folders above have rules too");
    let ignored = sh("pg-agents volume put repo/build").await.0;
    assert_eq!(files(&ignored, OWN).await, json!(["deep/one", "deep/two", "out"]));
    let plain =
        sh("cp -a repo plain; rm -rf plain/{.git,inner,private,a.swp}; pg-agents volume put plain").await.0;
    assert_eq!(
        files(&plain, OWN).await,
        json!([".env.example", ".gitignore", "docs/gen", "keep.log", "src/.gitignore", "src/a.c"])
    );

    let mount =
        "pg-agents run Look --detach --mount repo --mount-include ./.env --mount-include build/deep/one";
    assert_says(sh(&format!("{mount} --mount-max-mb 7")).await.1, "--mount-include PATH");
    let mounted = alice.value("SELECT id FROM resources WHERE spec ->> 'max_mb' = '7'", &[]).await;
    assert_eq!(files(mounted.as_str().unwrap(), SECRET).await, json!([".env", "build/deep/one"]));

    sh("truncate --size 2G repo/build/huge; truncate --size 17M repo/docs/{a,b}").await;
    let volumes = alice.value("SELECT count(*) FROM resources", &[]).await;
    for (arguments, words) in [
        ("--max-mb 20", "more than 20 MB, much of it in docs"),
        ("--include build --max-mb 1024", "much of it in build"),
        ("--max-mb 1025", "1..=1024"),
        ("--include ../excludes", "from the top"),
        ("--include .evn", "there is no .evn"),
    ] {
        assert_says(sh(&format!("! pg-agents volume put repo {arguments}")).await.1, words);
    }
    assert_says(sh(r"touch repo/docs/$'\xff'; ! pg-agents volume put repo").await.1, "not UTF-8");
    assert_eq!(alice.value("SELECT count(*) FROM resources", &[]).await, volumes);
}

#[tokio::test]
async fn login_files_and_private_keys_stay_behind_and_what_only_resembles_them_does_not() {
    let db = Postgres::start().await;
    let (alice, home) = (db.owner("alice").await, TempDir::new().unwrap());
    let make = r#"mkdir -p app/{web,.aws,.docker,env,prod.env.d}; cd app
        echo hunter2 | tee web/.npmrc .npmrc.bak prod.env PROD.ENV .env-ci .aws/credentials .docker/config.json >secrets.yaml
        echo hunter2 | tee credentials.json prod.tfvars terraform.tfstate.backup >site.p12
        pem() { echo "-----BEGIN $1-----\n$2\n-----END $1-----"; }
        printf -- "$(pem CERTIFICATE public)" >chain.pem
        printf -- "$(pem CERTIFICATE public)\n$(pem 'EC PRIVATE KEY' hunter2)" | tee site.pem >deploy
        echo "{\"private_key\": \"$(pem 'PRIVATE KEY' hunter2)\"}" >project-1.json
        echo "grep -e '$(pem 'PRIVATE KEY')'" >scan
        echo 'npmAuthToken: hunter2' >web/.yarnrc.yml; echo 'nodeLinker: pnp' >.yarnrc.yml
        touch example.env .env.sample env/a prod.env.d/b secrets.py secrets.example.yaml config.json
        git init -q --bare mirror.git; git -C mirror.git remote add origin https://alice:hunter2@example.com/a.git
        pg-agents volume put . --mode rw"#;

    let (id, told) = sh(&db, &home, make).await;

    let leaks = "SELECT path FROM read_files($1) WHERE position('hunter2' IN content) > 0";
    assert_eq!(alice.column(leaks, &[&id.trim()]).await, json!([]));
    let files = r#"SELECT path FROM list_files($1) WHERE kind = 'file' AND path !~ '^mirror' ORDER BY path COLLATE "C""#;
    #[rustfmt::skip]
    let kept = json!([
        ".env.sample", ".yarnrc.yml", "chain.pem", "config.json", "env/a", "example.env", "prod.env.d/b", "scan", "secrets.example.yaml", "secrets.py",
    ]);
    assert_eq!(alice.column(files, &[&id.trim()]).await, kept);
    assert_says(told, "secrets: .aws/credentials");

    alice.rows("SELECT write_file($1, 'site.pem', 'new')", &[&id.trim()]).await;
    let get = format!("pg-agents volume get {} app; grep -c hunter2 app/site.pem", id.trim());
    assert_eq!(sh(&db, &home, &get).await.0, "1\n");
}

#[tokio::test]
async fn copying_a_volume_back_leaves_the_folders_own_commits_and_secrets() {
    let db = Postgres::start().await;
    let (alice, home) = (db.owner("alice").await, TempDir::new().unwrap());
    let sh = async |script: &str| sh(&db, &home, script).await;
    let make = "git init -q repo; cd repo; echo old >code; git add .; git commit -qm first
        git remote add origin https://alice:hunter2@example.com/a.git; cp .git/config .git/config.bak
        echo hunter2 | tee .env .pgpass >.pypirc; pg-agents volume put . --mode rw";
    let id = sh(make).await.0.trim().to_owned();
    let leaks = "SELECT path FROM read_files($1) WHERE position('hunter2' IN content) > 0";
    assert_eq!(alice.column(leaks, &[&id]).await, json!([]));
    let write = "SELECT write_file($1, path, 'new', true)
        FROM unnest('{code,.env,.env.test,.git/hooks/pre-commit,inner/.git/config}'::text[]) path";
    alice.rows(write, &[&id]).await;

    let get = format!("pg-agents volume get {id} .");
    let look = "git log --format=%s; cat code .env.test .env";
    let (seen, told) = sh(&format!(
        "cd repo; git commit -qm second --allow-empty; {get}; test ! -e .git/hooks/pre-commit; {look}"
    ))
    .await;
    assert_eq!(seen, "second\nfirst\nnewnewhunter2\n");
    for words in ["Kept your own .git.", "pass --include .env.", "Copied inner/.git. Git runs"] {
        assert_says(&told, words);
    }
    let forced = format!("cd repo; {get} --include .git --include .env; grep -c hunter2 .git/config; {look}");
    assert_eq!(sh(&forced).await.0, "1\nfirst\nnewnewnew");

    let (tree, told) = sh("git -C repo worktree add -q ../tree; pg-agents volume put tree").await;
    assert_says(told, "outside the folder: .git");
    assert_eq!(alice.column("SELECT path FROM list_files($1)", &[&tree.trim()]).await, json!(["code"]));
    sh(&format!("cd tree; {get}; git status; grep new code")).await;
    let apart =
        "git init -q apart; cd apart; mv .git .store; echo 'gitdir: .store' >.git; pg-agents volume put .";
    assert_eq!(sh(apart).await.1, "", "a repository inside the folder is copied with what points to it");

    let example = pg_agents_tests::checkout("examples/coding/repo");
    let id = sh(&format!("pg-agents volume put '{example}' --mode rw")).await.0.trim().to_owned();
    alice.rows("SELECT write_file($1, '__pycache__/intervals.pyc', 'compiled')", &[&id]).await;
    assert_eq!(sh(&format!("pg-agents volume diff {id}")).await.0, "", "running its tests changes nothing");
}

const BEFORE: &str = r#"
    seq 100 >long; seq 30 | tee gone mode both to-link to-folder >'with space '; touch empty emptied-not
    printf 'a\r\nb\r\nc\r\n' >crlf; printf 'a\rb\nc\r' >cr; printf 'a\nb' | tee open closing >opening; echo >>opening
    printf 'caf\xe9\n' >latin; head -c 300000 /dev/urandom >binary; printf '\0' | tee binary-gone >to-text
    mkdir folder; echo 1 >folder/a; echo '*.pyc' >.gitignore; echo 1 >mine
    ln -s /etc/passwd absolute; ln -s ../../up outward; ln -s nowhere dangling; ln -s loop loop; ln -s folder to-file
    ln -s '100%25 ü' odd; ln -s /tmp link-to-folder"#;

const CHANGES: &str = r#"
    sed -i '1d; 40s/$/!/; 44d; 70a new' long; echo end >>long; rm gone empty binary-gone; touch new-empty
    chmod +x mode both; echo more | tee -a both 'with space ' latin emptied-not; sed -i s/b/B/ crlf cr open
    echo >>closing; printf 'a\nb' >opening; printf '\0\1' >>binary; echo text >to-text; printf 'x\0y' >new-binary
    ln -sf long to-link; rm to-file to-folder link-to-folder; echo file >to-file; ln -sfn /etc dangling
    mkdir to-folder link-to-folder; echo 1 | tee to-folder/a link-to-folder/a; rm -r folder; echo file >folder
    mkdir 'ü "q"'; for name in 'new
line' 'tab	' 'back\slash' '100%41' -- ' b'; do echo '--- a/x' >"ü \"q\"/$name"; done
    printf '#!/bin/sh' >tool; chmod +x tool; ln -s ../beyond new-link"#;

#[tokio::test]
async fn git_applies_the_patch_of_every_kind_of_change() {
    let db = Postgres::start().await;
    let _worker = Backend::Bubblewrap.worker(&db).start().await;
    let (alice, home) = (db.owner("alice").await, TempDir::new().unwrap());
    let sh = async |script: &str| sh(&db, &home, script).await;
    let same = async |one: &str, other: &str| {
        let list =
            |it: &str| format!("<(cd {it}; find . -name .git -prune -o -type f -perm -100 -print | sort)");
        sh(&format!("diff -r --no-dereference -x .git {one} {other}; diff {} {}", list(one), list(other)))
            .await
    };
    let make =
        format!("git init -q repo; cd repo; {BEFORE}; cp -a . ../before; pg-agents volume put . --mode rw");
    let id = sh(&make).await.0.trim().to_owned();
    assert_eq!(sh(&format!("pg-agents volume diff {id}; pg-agents volume get {id} back")).await.0, "");
    same("repo", "back").await;

    let script = format!("cd repo; {CHANGES}; touch a.pyc .env .git/new");
    alice.define("editor", json!({"command": ["sh", "-ec", script]})).await;
    let spawn = json!({"definition": "editor", "prompt": "Go", "options": {"resources": [id]}});
    alice.completed(alice.spawn(spawn).await).await;
    sh(&format!("pg-agents volume get {id} after; rm after/{{a.pyc,.env}}")).await;

    // The patch holds the agent's changes alone, whatever has happened to the folder since.
    let apply = format!("cd repo; echo 2 >mine; pg-agents volume diff {id} | tee ../patch | git apply");
    let told = sh(&format!("{apply}; grep 2 mine; echo 1 >mine")).await.1;
    assert_says(&told, "ignores: a.pyc");
    assert_says(&told, "secrets: .env");
    same("repo", "after").await;
    assert_says(sh(&format!("pg-agents volume diff {id} --include a.pyc | grep -a pyc")).await.0, "b/a.pyc");
    sh(&format!("cd back; touch own.pyc; pg-agents volume diff {id} . | git apply; rm own.pyc")).await;
    same("back", "after").await;

    let refusal = sh(&format!("! pg-agents volume get {id} before")).await.1;
    assert_says(refusal, "a folder is in its place");
    sh(&format!("pg-agents volume diff {id} | cmp - patch")).await;
    alice.rows("SELECT set_baseline($1)", &[&id]).await;
    assert_eq!(sh(&format!("pg-agents volume diff {id}")).await.0, "");
    let bare = volume(&alice, "/bare", json!({}), "rw").await;
    assert_says(sh(&format!("! pg-agents volume diff {bare}")).await.1, "volume diff SOURCE FOLDER");

    let example = blocks("docs/volumes.md", "sh");
    let binary = r#"psql -c "SELECT agents.write_file('$volume', 'b', '\x00')"; rm NOTES.md"#;
    let newer =
        format!("git init -q --object-format=sha256 newer; cd newer\n{example}\ngrep Reviewed NOTES.md");
    let id =
        sh(&format!("{newer}; {binary}; pg-agents volume diff $volume | git apply; echo $volume")).await.0;
    let (id, agent) = (uuid(&json!(id.lines().last())), alice.live_agent(&db, json!({}), json!({})).await);
    alice
        .rows("SELECT grant_access($1, $2, 'use'), grant_access($1, $2, 'write')", &[&id, &agent.agent_id])
        .await;
    for call in ["SELECT set_baseline($1)", "SELECT changed_files($1)"] {
        agent.session.refused(call, &[&id]).await.is("42501");
    }
}

# The project's commands. `make help` lists them; the work itself is in scripts/.

# The server to build for: the one that PG_CONFIG names, else PG_MAJOR (15 to 18), else the system's newest.
export PG_CONFIG PG_MAJOR
PREFIX ?= /usr/local
export PREFIX DESTDIR
# Handed to scripts through the environment, so that no value is ever parsed by a shell.
export B T FILE ROWS PROFILE PG_MAJORS

PG_AGENTS := "$${CARGO_TARGET_DIR:-target}/debug/pg-agents"
WITH_DOCKER := scripts/sandbox with-docker

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo chat dev build agent-image test-tools lint check check-plain test test-kubernetes test-podman test-full bench install package

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

demo: ## Fill a table's columns for ten commits, or for the lines of FILE=, and print it
	@examples/demo/rows >/dev/null
	@scripts/install-packages build python llama
	@$(MAKE) --no-print-directory build
	@RUST_LOG="$${RUST_LOG:-warn}" $(PG_AGENTS) dev -- examples/demo/run

chat: ## Start the chat application of examples/chat, with a private Postgres, a worker and a model
	@scripts/install-packages build python llama
	@$(MAKE) --no-print-directory build
	@RUST_LOG="$${RUST_LOG:-warn}" $(PG_AGENTS) dev -- examples/chat/run

dev: ## Start a private Postgres, a worker and a model from this checkout
	@scripts/install-packages build python llama
	@$(MAKE) --no-print-directory build
	@scripts/sandbox prepare $(PG_AGENTS) dev

build: ## Build everything with the quick profile, and stage a private Postgres with the extension
	@scripts/install-packages build
	@scripts/build all dev >/dev/null

agent-image: ## Build the default sandbox image, pg-agents/agent
	@scripts/sandbox prepare

test-tools:
	@scripts/install-packages docker bubblewrap python test
	@scripts/install-tool test-python >/dev/null
	@scripts/install-tool node-pg >/dev/null
	@$(WITH_DOCKER) scripts/sandbox prepare
	@$(WITH_DOCKER) scripts/sandbox image test

lint: ## Check the Rust, shell, Python and SQL
	@scripts/install-packages build python lint
	@scripts/lint

check: test-tools ## Run the tests without lint; T=name runs those whose name holds that
	@scripts/install-packages build
	@scripts/build released >/dev/null
	@$(WITH_DOCKER) scripts/build test

check-plain: test-tools ## The same in the plain install, which a role with only CREATEROLE makes
	@scripts/install-packages build
	@$(WITH_DOCKER) scripts/build test-plain

# What `test` also runs in the plain install: the parts that depend on rights, roles and native code.
PLAIN_TESTS := entries:: catalogue:: callbacks:: db_roles:: external_runs:: end_users:: sealed:: waits:: dumps:: \
	spawning:: tools::functions application::triggers application::copies application::owners kit::end_to_end

test: ## Install what is missing, then lint and run the tests
	@scripts/install-packages build python lint
	@# The tests' tools and images are fetched while the linters run, since that mostly waits.
	@$(MAKE) --no-print-directory test-tools & tools=$$!; \
		$(MAKE) --no-print-directory lint; linted=$$?; wait $$tools && exit $$linted
	@$(MAKE) --no-print-directory check
	@T="$${T:-$(PLAIN_TESTS)}" $(WITH_DOCKER) scripts/build test-plain

test-kubernetes: ## Run the Helm chart and the sandbox conformance suite on a real one-node cluster, as root
	@scripts/install-packages build docker kubernetes
	@$(WITH_DOCKER) scripts/sandbox image agent
	@scripts/build all dev >/dev/null
	@scripts/build cargo test --no-run
	@T="$${T:-kubernetes::}" CARGO_NET_OFFLINE=true $(WITH_DOCKER) scripts/with-kubernetes scripts/build test --ignored

test-podman: ## Run the sandbox conformance suite on Podman's socket, as root
	@scripts/install-packages build docker podman test
	@$(WITH_DOCKER) scripts/sandbox image agent
	@T="$${T:-conformance::docker:: auto_takes}" $(WITH_DOCKER) scripts/sandbox with-podman scripts/build test

test-full: test test-kubernetes test-podman ## Also the slow tests, Kubernetes, Podman, Postgres 15 to 18, the demo, Compose and the packages
	@$(WITH_DOCKER) scripts/build test --ignored --skip kubernetes::
	@# `test` has run on the default server, which leaves the other three.
	@tested=$$(scripts/build postgres-major) && for major in 15 16 17 18; do \
		[ $$major = $$tested ] || $(MAKE) --no-print-directory check PG_CONFIG= PG_MAJOR=$$major || exit; done
	@for major in 15 18; do $(MAKE) --no-print-directory check-plain PG_CONFIG= PG_MAJOR=$$major || exit; done
	@# Each managed service is imitated on another version.
	@for pair in supabase:15 rds:16 neon:17; do \
		PG_AGENTS_TEST_SERVICE=$${pair%:*} $(MAKE) --no-print-directory check-plain PG_CONFIG= PG_MAJOR=$${pair#*:} || exit; done
	@$(MAKE) --no-print-directory build
	@$(WITH_DOCKER) scripts/check-dev processes
	@$(WITH_DOCKER) scripts/check-dev demo
	@$(WITH_DOCKER) scripts/check-packages compose
	@scripts/install-packages package
	@$(WITH_DOCKER) scripts/check-packages debs
	@$(WITH_DOCKER) scripts/check-packages cargo
	@$(WITH_DOCKER) scripts/check-dev bench

bench: ## Run the benchmarks beside their peers, on a release build; B="name ..." runs those
	@scripts/install-packages build docker bubblewrap python
	@$(WITH_DOCKER) scripts/sandbox prepare
	@$(WITH_DOCKER) scripts/build bench release

install: ## Install a release build: the extension for PG_CONFIG's server, the programs under PREFIX/bin
	@scripts/install-packages build
	@scripts/build install

package: ## Build the .debs and a tarball into target/packages; PG_MAJORS="17 18" limits the servers
	@scripts/install-packages build package
	@packaging/build

name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        # The upgrade tests build the last release from its commit.
        with: {fetch-depth: 0}
      # Ubuntu denies user namespaces to unconfined programs, and bubblewrap's tests need them.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test

#!/bin/sh
# Installs, upgrades, rolls back or removes aac-sidecar. It never changes configuration or state.
# The braces make a shell read the whole script before it runs any, so a download that was cut short does nothing.
{
set -eu

ACCOUNT=aac-sidecar
UNIT_FOLDER=/etc/systemd/system
UNITS="aac-sidecar.service aac-sidecar-renew.service aac-sidecar-renew.timer"
SYSTEM_CONFIG=/etc/aac/sidecar-config.yaml
# Holds the archive's checksum, and tells our release folders from those of another installer.
MARK=.archive-sha256
VERSION_PATTERN='[0-9][0-9A-Za-z.+-]*'
NEWLINE='
'

usage() {
  cat <<'END'
Usage: sh install.sh [options]

  --from URL|DIR     Where the release files are (else the folder of this script)
  --version VERSION  Install this version and no other
  --public-key FILE  Require a signature on checksums.txt by this key
  --prefix DIR       Link DIR/bin/aac-sidecar to a folder in DIR/lib/aac-sidecar/releases
                     (else ~/.local; for root, /usr/local/bin and /opt/aac/sidecar/releases)
  --config FILE|DIR  A configuration to check before switching, now and in later runs; may be repeated
  --no-check         Switch without that check
  --systemd          Also install the service, its user and the certificate renewal timer
  --rollback         Return to the version that was in use before this one
  --uninstall        Remove the program and its units; keep configuration, state and the user
END
}

say() { printf '%s\n' "$*" >&2; }
fail() { say "install.sh: $*"; exit 1; }
misuse() { say "install.sh: $* See --help."; exit 2; }
has() { command -v "$1" >/dev/null 2>&1; }
is_root() { [ "$(id -u)" = 0 ]; }
is_ours() { [ -f "${1%/*}/$MARK" ]; }

absolute() {
  case $2 in
    /*) printf '%s\n' "$2" ;;
    *) printf '%s\n' "$1/$2" ;;
  esac
}

# Prints where a symbolic link points, or nothing.
target_of() {
  if [ -L "$1" ]; then absolute "${1%/*}" "$(readlink "$1")"; fi
}

# Points link $2 at file $1 in one step.
point() {
  ln -sf "$1" "$2.new"
  mv -f "$2.new" "$2"
}

# Adds the configuration at $1, which may name the file or its folder, to the lines of `configs`.
add_config() {
  case $1 in *"$NEWLINE"*) misuse "--config takes a path without a line break." ;; esac
  file=$(absolute "$PWD" "$1")
  if [ -d "$file" ]; then file=${file%/}/sidecar-config.yaml; fi
  [ -f "$file" ] || fail "$file is not a file. Give --config the sidecar's configuration, or its folder."
  configs=${configs:+$configs$NEWLINE}$file
}

read_options() {
  action=install from='' version='' public_key='' prefix='' configs='' check=yes systemd='' given=' '
  while [ $# -gt 0 ]; do
    option=$1
    shift
    case $option in
      --from=* | --version=* | --public-key=* | --prefix=* | --config=*) set -- "${option%%=*}" "${option#*=}" "$@" ;;
      --from | --version | --public-key | --prefix | --config)
        case ${1:-} in '' | --*) misuse "$option needs a value." ;; esac
        case $given in *" $option "*) [ "$option" = --config ] || misuse "$option is given twice. Give it once." ;; esac
        case $option in
          --from) from=${1%/} ;;
          --version) version=${1#v} ;;
          --public-key) public_key=$1 ;;
          --prefix) prefix=$(absolute "$PWD" "$1") ;;
          --config) add_config "$1" ;;
        esac
        shift
        ;;
      --rollback | --uninstall)
        [ "$action" = install ] || misuse "Choose one of --rollback and --uninstall."
        action=${option#--}
        ;;
      --no-check) check='' ;;
      --systemd) systemd=yes ;;
      -h | --help) usage; exit 0 ;;
      *) misuse "There is no option $option." ;;
    esac
    given="$given$option "
  done
  [ "$action" = install ] || [ -z "$version" ] || misuse "--version does not go with --$action."
}

choose_folders() {
  if [ -z "$prefix" ] && is_root; then
    bin=/usr/local/bin home=/opt/aac/sidecar
  else
    [ -n "$prefix" ] || [ -n "${HOME:-}" ] || misuse "HOME is not set, so --prefix is needed."
    prefix=${prefix:-$HOME/.local}
    # One spelling for each folder, since later runs compare paths.
    if [ "$action" = install ]; then mkdir -p "$prefix" || fail "$prefix cannot be made. Choose another --prefix."; fi
    if [ -d "$prefix" ]; then prefix=$(cd "$prefix" && pwd -P); fi
    bin=${prefix%/}/bin home=${prefix%/}/lib/aac-sidecar
  fi
  link=$bin/aac-sidecar work=$home/.work
}

lock() {
  if ! mkdir -p "$home/releases" "$bin" || [ ! -w "$home" ] || [ ! -w "$bin" ]; then
    fail "$home and $bin must be writable. Run as their owner, or choose another --prefix."
  fi
  holder=$(readlink "$home/.lock" || true)
  if [ -n "$holder" ] && ! kill -0 "$holder" 2>/dev/null; then rm -f "$home/.lock"; fi
  ln -s "$$" "$home/.lock" 2>/dev/null ||
    fail "Another install.sh is at work here. Wait for it, or remove $home/.lock if there is none."
  trap unlock EXIT
  trap 'exit 1' HUP INT TERM
  rm -rf "$work"
  mkdir "$work"
  current=$(target_of "$link") previous=$(target_of "$home/previous")
}

unlock() {
  rm -rf "$work" "$home/.lock"
  rmdir "$home/releases" "$home" 2>/dev/null || true
}

host_platform() {
  case $(uname -m) in
    x86_64 | amd64) cpu=amd64 ;;
    aarch64 | arm64) cpu=arm64 ;;
    *) fail "There is no build for $(uname -m) processors, only for x86-64 and arm64." ;;
  esac
  case $(uname -s) in
    Darwin) echo "darwin_$cpu" ;;
    Linux)
      # A glibc system may have musl's loader too.
      if [ -e "/lib/ld-musl-$(uname -m).so.1" ] && ! getconf GNU_LIBC_VERSION >/dev/null 2>&1; then
        echo "linux_${cpu}_musl"
      else
        echo "linux_$cpu"
      fi
      ;;
    *) fail "There is no build for $(uname -s), only for Linux and macOS." ;;
  esac
}

choose_source() {
  if [ -z "$from" ]; then
    # In a pipe, $0 is the shell's name.
    case $0 in *.sh) from=$(dirname "$0") ;; esac
    if [ -z "$from" ] || [ ! -f "$from/checksums.txt" ]; then
      misuse "Give --from the URL or folder that holds checksums.txt and the archives."
    fi
  fi
  case $from in
    https://*) ;;
    http://*)
      [ -n "$public_key" ] || printf '%s\n' "$from" | grep -Eq '^http://(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?(/|$)' ||
        fail "Over plain HTTP, the checksums could be forged along with the archive. Use https, or give --public-key."
      ;;
    file://*) from=${from#file://} ;;
    *://*) misuse "--from takes an https or http URL, or a folder." ;;
    *) from=$(absolute "$PWD" "$from") ;;
  esac
}

# Copies one release file into the work folder, so that what is checked is what is unpacked.
fetch() {
  case $from in
    /*) cp "$from/$1" "$work/$1" ;;
    *)
      if has curl; then
        curl -fsSLg --proto-redir "=https${public_key:+,http}" --connect-timeout 30 --speed-time 60 -o "$work/$1" "$from/$1"
      elif has wget && [ -n "$public_key" ]; then
        wget -q -O "$work/$1" "$from/$1"
      elif has wget; then
        # It cannot be told to follow only the redirects that stay on https.
        wget -q --max-redirect=0 -O "$work/$1" "$from/$1" ||
          fail "$1 could not be fetched. Check --from. Without --public-key, wget must be GNU's and follows no redirect."
      else
        fail "Downloading needs curl or wget. Install one, or copy the release here and give --from its folder."
      fi
      ;;
  esac || fail "$1 could not be fetched. Check --from, and that the release there is complete."
}

verify_signature() {
  has openssl || fail "--public-key needs openssl. Install it, or verify the release on a host that has it."
  openssl pkey -pubin -in "$public_key" -noout 2>/dev/null ||
    fail "$public_key cannot be read as a PEM public key. Give --public-key the publisher's key."
  fetch checksums.txt.sig
  openssl dgst -sha256 -verify "$public_key" -signature "$work/checksums.txt.sig" "$work/checksums.txt" >/dev/null 2>&1 ||
    fail "The signature on checksums.txt is not by $public_key. Do not use this release; check the key and the source."
}

# Sets version, archive and checksum from checksums.txt.
choose_archive() {
  platform=$(host_platform)
  offered=$(LC_ALL=C tr -cd '\n -~' <"$work/checksums.txt" |
    sed -n "s/^\([0-9a-f]\{64\}\) [ *]aac-sidecar_\($VERSION_PATTERN\)_$platform\.tar\.gz *\$/\2 \1/p")
  [ -n "$offered" ] || fail "checksums.txt lists no archive for $platform. Check --from."
  checksum='' versions='' wanted=$version
  while read -r listed sum; do
    versions="$versions $listed"
    if [ -z "$wanted" ] || [ "$listed" = "$wanted" ]; then
      [ -z "$checksum" ] || fail "checksums.txt lists several archives for $platform. Choose one with --version."
      version=$listed checksum=$sum
    fi
  done <<END
$offered
END
  [ -n "$checksum" ] || fail "Version $wanted is not there. That source has:$versions."
  archive=aac-sidecar_${version}_$platform.tar.gz
}

sha256() {
  if has sha256sum; then sha256sum; elif has shasum; then shasum -a 256; else
    fail "Checking the archive needs sha256sum or shasum. Install one."
  fi
}

unpack() {
  actual=$(sha256 <"$work/$archive")
  [ "${actual%% *}" = "$checksum" ] || fail "$archive does not match its checksum. Fetch the release again."
  mkdir "$work/release"
  tar -xzof "$work/$archive" -C "$work/release" || fail "$archive could not be unpacked. Check that $home has space."
  echo "$checksum" >"$work/release/$MARK"
  reported=$("$work/release/aac-sidecar" -version) ||
    fail "The $platform build does not run here. Check that $home allows executables and, on Alpine, add libstdc++."
  [ "$reported" = "aac-sidecar $version" ] || fail "$archive holds $reported. Fetch the release again."
}

# Whether the installed service runs from this installation.
has_service() { grep -qF "ExecStart=$link " "$UNIT_FOLDER/aac-sidecar.service" 2>/dev/null; }
is_systemd_running() { [ -d /run/systemd/system ]; }

prepare_service() {
  is_root || fail "--systemd needs root. Run it with sudo."
  has systemctl || fail "This host has no systemd. Leave out --systemd."
  case $link in
    /home/* | /root/* | /tmp/* | /var/tmp/* | *[!A-Za-z0-9/._-]*)
      fail "The service could not run from $bin. Leave out --prefix, or choose a plain path such as /usr/local." ;;
  esac
  if [ -e "$UNIT_FOLDER/aac-sidecar.service" ] && ! has_service; then
    fail "$UNIT_FOLDER/aac-sidecar.service runs another installation. Stop that service and move the file aside."
  fi
}

add_account() {
  getent group "$ACCOUNT" >/dev/null || groupadd --system "$ACCOUNT"
  getent group "$ACCOUNT-renew" >/dev/null || groupadd --system "$ACCOUNT-renew"
  getent passwd "$ACCOUNT" >/dev/null ||
    useradd --system --gid "$ACCOUNT" --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin "$ACCOUNT"
}

# Later runs find the configurations through the links config, config.2, config.3 and so on.
remember_configs() {
  count=0
  while IFS= read -r file; do
    count=$((count + 1))
    if [ "$count" = 1 ]; then point "$file" "$home/config"; else point "$file" "$home/config.$count"; fi
  done <<END
$configs
END
  while count=$((count + 1)) && [ -L "$home/config.$count" ]; do rm -f "$home/config.$count"; done
}

remembered_configs() {
  target_of "$home/config"
  for remembered in "$home"/config.[0-9]*; do target_of "$remembered"; done
}

# Has executable $1 check configuration $2, as the user that will run it.
check_config() {
  set -- "$1" check -config "$2"
  if [ -n "$systemd" ]; then set -- runuser -u "$ACCOUNT" -- "$@"; fi
  (cd / && "$@" >&2 </dev/null)
}

# Has executable $1 check every configuration.
check_configs() {
  [ -n "$check" ] || return 0
  files=${configs:-$(remembered_configs)}
  if [ -z "$files" ]; then
    files=$SYSTEM_CONFIG
    if [ -z "$systemd" ] && [ -f sidecar-config.yaml ]; then files=$PWD/sidecar-config.yaml; fi
    [ -r "$files" ] || return 0
  fi
  refused=''
  while IFS= read -r file; do
    check_config "$1" "$file" || refused="${refused:+$refused, }$file"
  done <<END
$files
END
  [ -z "$refused" ] ||
    fail "That version refuses $refused${systemd:+ as user $ACCOUNT}, so it was not switched to. Fix the above and run this again, or pass --no-check."
}

# Makes executable $1 the one in use, with the units of its release.
activate() {
  point "$1" "$link"
  if [ -z "$systemd" ] || ! is_ours "$1"; then return 0; fi
  for unit in $UNITS; do
    sed "s|/usr/local/bin/aac-sidecar|$link|" "${1%/*}/systemd/$unit" >"$UNIT_FOLDER/.$unit.new"
    mv -f "$UNIT_FOLDER/.$unit.new" "$UNIT_FOLDER/$unit"
  done
  if is_systemd_running; then systemctl daemon-reload; fi
}

# The wait is shorter than the unit's RestartSec, so a refused start is seen as one.
stays_up() { systemctl restart aac-sidecar.service && sleep 3 && systemctl is-active --quiet aac-sidecar.service; }

switch_to() {
  restart=''
  if [ -n "$systemd" ] && is_systemd_running && [ "$1" != "$current" ]; then
    case $(systemctl is-active aac-sidecar.service) in active | activating) restart=yes ;; esac
  fi
  if [ -n "$current" ] && [ "$1" != "$current" ]; then point "$current" "$home/previous"; fi
  activate "$1"
  if [ -n "$restart" ] && [ -n "$current" ] && ! stays_up; then
    activate "$current"
    if [ -n "$previous" ]; then point "$previous" "$home/previous"; else rm -f "$home/previous"; fi
    systemctl restart aac-sidecar.service || true
    fail "The service did not stay up, so $current is back in use. See: journalctl -u aac-sidecar"
  fi
  if [ -n "$configs" ]; then remember_configs; fi
  if [ -z "$systemd" ] && [ -n "$current" ] && [ "$1" != "$current" ]; then
    say "A running sidecar keeps its version until you restart it."
  fi
}

enable_service() {
  systemctl enable --quiet aac-sidecar.service aac-sidecar-renew.timer
  if is_systemd_running; then systemctl start aac-sidecar-renew.timer; fi
  if [ ! -f "$SYSTEM_CONFIG" ]; then
    say "Next, as root:"
    say "  $link init /etc/aac --name NAME --url https://HOST:9443"
    say "  chown -R $ACCOUNT: /etc/aac"
    say "  systemctl start aac-sidecar"
  elif is_systemd_running; then
    stays_up || fail "The service is installed, but did not stay up. See: journalctl -u aac-sidecar"
  fi
}

# Removes our release folders, except those of the executables named.
remove_releases() {
  for executable in "$home"/releases/*/aac-sidecar; do
    if is_ours "$executable" && [ "$executable" != "${1:-}" ] && [ "$executable" != "${2:-}" ]; then
      rm -rf "${executable%/*}"
    fi
  done
}

install() {
  if [ -e "$link" ] && [ ! -L "$link" ]; then fail "$link is not a link that an installer made. Move it aside."; fi
  fetch checksums.txt
  if [ -n "$public_key" ]; then verify_signature; fi
  choose_archive
  folder=$home/releases/$version
  if [ -e "$folder" ] && [ "$(cat "$folder/$MARK" 2>/dev/null)" != "$checksum" ]; then
    fail "$folder holds another build of $version. Move it aside, or run --uninstall first."
  fi
  fetch "$archive"
  unpack
  if [ -n "$systemd" ]; then add_account; fi
  check_configs "$work/release/aac-sidecar"
  # A power cut must not leave the link pointing at data that never reached the disk.
  sync "$work/release/aac-sidecar" 2>/dev/null || sync
  cp "$work/release/install.sh" "$work/install.sh"
  if [ -d "$folder" ]; then mv -f "$work/release/aac-sidecar" "$folder/"; else mv "$work/release" "$folder"; fi
  is_new_service=$systemd
  if has_service; then is_new_service=''; fi
  switch_to "$folder/aac-sidecar"
  mv -f "$work/install.sh" "$home/install.sh"
  remove_releases "$folder/aac-sidecar" "$(target_of "$home/previous")"
  if [ -n "$public_key" ]; then verified="checksum and signature"; else verified="checksum, but no signature,"; fi
  echo "Installed aac-sidecar $version as $link, with its $verified verified."
  say "Its manual starts at $folder/README.md."
  case :$PATH: in *:"$bin":*) ;; *) say "Add $bin to your PATH." ;; esac
  if [ -n "$is_new_service" ]; then enable_service; fi
}

rollback() {
  if [ ! -x "$previous" ] || [ "$previous" = "$current" ]; then
    fail "There is no earlier version in $home. Install the one you want with --from."
  fi
  # Another program of this name may have no `check`.
  if is_ours "$previous"; then check_configs "$previous"; fi
  switch_to "$previous"
  echo "Rolled back to $previous."
}

uninstall() {
  if has_service; then
    if is_systemd_running; then systemctl stop aac-sidecar-renew.timer aac-sidecar.service; fi
    systemctl disable --quiet aac-sidecar.service aac-sidecar-renew.timer
    for unit in $UNITS; do rm -f "$UNIT_FOLDER/$unit"; done
    if is_systemd_running; then systemctl daemon-reload; fi
  fi
  if [ -n "$current" ] && is_ours "$current"; then rm -f "$link"; fi
  remove_releases
  rm -f "$home/previous" "$home/config" "$home"/config.[0-9]* "$home/install.sh"
  echo "Removed aac-sidecar from $home. Configuration and state are as they were."
}

umask 022
read_options "$@"
if [ "$action" = install ]; then choose_source; fi
choose_folders
if [ "$action" != install ] && [ ! -d "$home/releases" ]; then
  fail "Nothing is installed in $home. Give the --prefix that it was installed with."
fi
if has_service; then systemd=yes; elif [ "$action" != install ]; then systemd=''; fi
if [ -n "$systemd" ]; then prepare_service; fi
lock
"$action"
}

//! What credentials tend to look like. A secret with a plain name and no known form is missed.

use memchr::memmem::find;

/// How the words of a name end, in capitals.
const ENDINGS: [&str; 12] = [
    "TOKEN",
    "SECRET",
    "SECRETS",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "CREDENTIALS",
    "APIKEY",
    "ACCESSKEY",
    "PRIVATEKEY",
    "SECRETKEY",
];
const WORDS: [&str; 9] = ["KEY", "KEYS", "PASS", "PWD", "AUTH", "PAT", "JWT", "COOKIE", "DSN"];
const HARMLESS_NAMES: [&str; 2] = ["PWD", "SSH_AUTH_SOCK"];
/// How the tokens of AWS, GitHub, GitLab, Google, npm, PyPI, Slack and others begin, and JSON web tokens.
const PREFIXES: [&str; 15] = [
    "AKIA",
    "ASIA",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "AIza",
    "npm_",
    "pypi-",
    "xoxb-",
    "xoxp-",
    "sk_live_",
    "eyJ",
];
const SHORTEST_TOKEN: usize = 20;
const PRIVATE_KEY: &[u8] = b"PRIVATE KEY-----";

const PATH_PARTS: [&str; 6] =
    ["/.ssh/id_", "/secrets/", "/.gnupg/", "/.env.", "/ssl/private/", "/etc/shadow"];
const PATH_ENDINGS: [&str; 15] = [
    "/id_rsa",
    "/id_ed25519",
    "/id_ecdsa",
    ".env",
    ".netrc",
    ".pgpass",
    ".npmrc",
    ".pypirc",
    ".key",
    ".p12",
    ".pfx",
    ".jks",
    ".keytab",
    ".docker/config.json",
    ".kube/config",
];
/// A program called `token.py` is no token.
const CODE_ENDINGS: [&str; 12] =
    [".py", ".pyc", ".rb", ".pm", ".js", ".go", ".rs", ".c", ".h", ".cpp", ".o", ".so"];

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|it: char| !it.is_ascii_alphabetic()).map(str::to_ascii_uppercase)
}

fn has_ending(word: &str) -> bool {
    ENDINGS.iter().any(|it| word.ends_with(it))
}

fn is_name(name: &str) -> bool {
    !HARMLESS_NAMES.contains(&name)
        && words(name).any(|it| has_ending(&it) || WORDS.contains(&&*it))
}

pub fn holds_private_key(bytes: &[u8]) -> bool {
    // A library that reads keys has the words too, but no line of base 64 after them.
    find(bytes, PRIVATE_KEY).is_some_and(|at| {
        matches!(bytes[at + PRIVATE_KEY.len()..], [b'\n' | b'\r' | b'\\', next, ..] if next != 0)
    })
}

fn is_value(value: &[u8]) -> bool {
    let text = String::from_utf8_lossy(value);
    let is_token =
        |it: &str| it.len() >= SHORTEST_TOKEN && PREFIXES.iter().any(|start| it.starts_with(start));
    let has_password = |rest: &str| {
        let authority = rest.split(['/', ' ']).next().and_then(|it| it.rsplit_once('@'));
        authority.is_some_and(|(user, _)| user.contains(':'))
    };
    text.split([' ', ':', '=']).any(is_token)
        || text.split("://").skip(1).any(has_password)
        || holds_private_key(value)
}

pub fn is_variable(name: &str, value: &[u8]) -> bool {
    !value.is_empty() && is_name(name) || is_value(value)
}

pub fn is_path(path: &str) -> bool {
    let (path, name) = (format!("/{path}"), path.rsplit('/').next().unwrap_or(path));
    let is_known = PATH_PARTS.iter().any(|it| path.contains(it))
        || PATH_ENDINGS.iter().any(|it| path.ends_with(it));
    let is_code = CODE_ENDINGS.iter().any(|it| name.ends_with(it)) || name.contains(".so.");
    let is_named = !path.ends_with("/etc/passwd") && words(name).any(|it| has_ending(&it));
    (is_known || is_named) && !is_code && !name.ends_with(".pub")
}

/// The positions of the arguments that are credentials, or follow an option that is named like one.
pub fn among(command: &[&[u8]]) -> impl Iterator<Item = usize> {
    (1..command.len()).filter(|&position| {
        let [before, own] = [command[position - 1], command[position]].map(String::from_utf8_lossy);
        let follows_option =
            before.starts_with("--") && !before.contains('=') && !own.starts_with('-');
        let assigned = own.split_once('=').filter(|(name, _)| !name.contains(' '));
        is_value(own.as_bytes())
            || follows_option && is_variable(&before, own.as_bytes())
            || assigned.is_some_and(|(name, value)| is_variable(name, value.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_values_are_told_from_their_lookalikes() {
        for name in [
            "GITHUB_TOKEN",
            "PGPASSWORD",
            "AWS_SECRET_ACCESS_KEY",
            "MYSQL_PWD",
            "npm_config__authToken",
        ] {
            assert!(is_variable(name, b"x") && !is_variable(name, b""), "{name}");
        }
        for name in
            ["PWD", "OLDPWD", "PATH", "GIT_AUTHOR_NAME", "KEYBOARD", "TOKENIZERS_PARALLELISM"]
        {
            assert!(!is_variable(name, b"x"), "{name}");
        }
        assert!(is_variable("DATABASE", b"postgres://me:word@host/db"));
        assert!(!is_variable("DATABASE", b"postgres://me@host:5432/a@b"));
    }

    #[test]
    fn paths_and_arguments_are_too() {
        assert!(
            [".env", "/home/a/.aws/credentials", "a/.ssh/id_rsa", "db-password.txt"]
                .into_iter()
                .all(is_path)
        );
        assert!(
            !["/etc/passwd", "/usr/bin/env", "lib/token.py", "a/.ssh/id_rsa.pub"]
                .into_iter()
                .any(is_path)
        );
        let command = ["curl", "--token", "x", "--password=y", "--verbose", "z"].map(str::as_bytes);
        assert_eq!(Vec::from_iter(among(&command)), [2, 3]);
    }
}

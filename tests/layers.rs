//! Keeps imports going one way. Cargo refuses a cycle of crates, and these tests refuse one of modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// A module or an item, by its names from the root of its crate.
type Name = Vec<String>;

/// What the modules of one crate import, outside their unit tests.
#[derive(Default)]
struct Imports {
    modules: BTreeSet<Name>,
    /// Each module with each path that it writes.
    paths: Vec<(Name, Name)>,
    /// Each name that a `use` brings into a module, with the path that it stands for there.
    aliases: BTreeMap<Name, Name>,
    module: Name,
    source: PathBuf,
}

impl Imports {
    fn of(source: &Path) -> Self {
        let mut imports = Self { source: source.into(), ..Self::default() };
        imports.read(["lib.rs", "main.rs"].map(|root| source.join(root)));
        imports
    }

    fn read(&mut self, candidates: [PathBuf; 2]) {
        let text = candidates.iter().find_map(|file| fs::read_to_string(file).ok());
        self.visit_file(&syn::parse_file(&text.unwrap_or_else(|| panic!("no {candidates:?}"))).unwrap());
    }

    fn add_use(&mut self, tree: &UseTree, prefix: &[String]) {
        let longer = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(step) => return self.add_use(&step.tree, &longer(&step.ident)),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_use(tree, prefix)),
            UseTree::Glob(_) => (prefix.to_vec(), None),
            UseTree::Name(it) => (longer(&it.ident), Some(&it.ident)),
            UseTree::Rename(it) => (longer(&it.ident), Some(&it.rename)),
        };
        self.aliases
            .extend(alias.map(|alias| ([&self.module[..], &[alias.to_string()]].concat(), path.clone())));
        self.paths.push((self.module.clone(), path));
    }

    /// The module that defines what `path` names in `module`, behind any re-exports. A path into another crate
    /// gives the module that wrote it.
    fn home(&self, module: &[String], path: &[String]) -> Name {
        let Some((first, rest)) = path.split_first() else { return module.to_vec() };
        let inner = [module, &path[..1]].concat();
        match (first.as_str(), self.aliases.get(&inner)) {
            ("crate", _) => self.home(&[], rest),
            ("self", _) => self.home(module, rest),
            ("super", _) => self.home(&module[..module.len() - 1], rest),
            _ if self.modules.contains(&inner) => self.home(&inner, rest),
            (_, Some(meant)) if meant[0] != *first => self.home(module, &[meant, rest].concat()),
            _ => module.to_vec(),
        }
    }

    /// The imports that are part of a cycle. A module and those inside it count as one.
    fn cycles(&self) -> Vec<String> {
        let between_siblings = |(from, path): &(Name, Name)| {
            let to = self.home(from, path);
            let parting = from.iter().zip(&to).position(|(from, to)| from != to)?;
            Some((from[..=parting].join("::"), to[..=parting].join("::")))
        };
        let mut edges: BTreeSet<_> = self.paths.iter().filter_map(between_siblings).collect();
        loop {
            let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            if edges.extract_if(.., |(from, to)| !imported.contains(from) || !importers.contains(to)).count()
                == 0
            {
                return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
            }
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident == "tests" {
            return;
        }
        self.module.push(item.ident.to_string());
        self.modules.insert(self.module.clone());
        let folder = self.source.join(self.module.join("/"));
        match item.content {
            Some(_) => visit::visit_item_mod(self, item),
            None => self.read([folder.with_extension("rs"), folder.join("mod.rs")]),
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&item.tree, &[]);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths
                .push((self.module.clone(), path.segments.iter().map(|it| it.ident.to_string()).collect()));
        }
        visit::visit_path(self, path);
    }
}

#[test]
fn no_module_is_in_an_import_cycle() {
    let crates = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../crates")).unwrap();
    let mut cycles: BTreeMap<_, _> = (crates.map(Result::unwrap))
        .map(|folder| (folder.file_name(), Imports::of(&folder.path().join("src")).cycles()))
        .collect();
    assert!(cycles.contains_key(std::ffi::OsStr::new("engine")));
    cycles.retain(|_, imports| !imports.is_empty());
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn a_cycle_is_found_behind_a_re_export() {
    let source = tempfile::tempdir().unwrap();
    let cycles = |b: &str| {
        let root =
            format!("mod a {{ use crate::B; }} mod b {{ {b} }} mod c {{ use super::a; }} pub use b::B;");
        fs::write(source.path().join("lib.rs"), root).unwrap();
        Imports::of(source.path()).cycles()
    };
    assert_eq!(cycles("pub struct B(crate::a::A);"), ["a -> b", "b -> a"]);
    assert_eq!(cycles("pub struct B(other::A);"), [""; 0]);
}

#[test]
fn the_engine_links_no_client_of_postgres_or_kafka() {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--package=outboxd-engine", "--edges=normal", "--prefix=none"])
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let tree = String::from_utf8(tree.stdout).unwrap();
    let has = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    assert_eq!(["outboxd-publisher", "tokio-postgres", "rdkafka"].map(has), [true, false, false], "{tree}");
}

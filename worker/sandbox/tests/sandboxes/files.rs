//! Copying files in and out.

use evalq_sandbox::{Content, SandboxError};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::lab::{Lab, MIB, add_file, sh, shell, succeeded, tar_of, until_exists};

crate::on_every_backend!(
    files_and_folders_replace_what_is_there,
    a_planted_link_leads_nowhere,
    a_commands_own_folder_is_closed_to_other_processes,
    only_regular_files_are_read,
    a_bad_path_or_archive_is_refused_and_harms_nothing,
);

async fn files_and_folders_replace_what_is_there(lab: &Lab) {
    let sandbox = lab.start_with(json!({"user": "nobody"})).await;
    sh(&sandbox, "mkdir -p repo/old tool/inner; touch repo/conftest.py; chmod 000 repo").await;
    let tar = tar_of(|builder| {
        add_file(builder, "src/run.sh", 0o755, "echo ran");
        let mut link = tar::Header::new_gnu();
        link.set_entry_type(tar::EntryType::Symlink);
        link.set_mode(0o777);
        link.set_size(0);
        builder.append_link(&mut link, "link", "src/run.sh").unwrap();
    });
    let large: Vec<u8> = (0..3 * MIB).map(|n| (n % 251) as u8).collect();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, &large).unwrap();

    let puts = tokio::try_join!(
        sandbox.put(None, "./repo/", Content::Folder(tar.path().to_path_buf())),
        sandbox.put(None, "tool", Content::File { path: file.path().to_path_buf(), executable: true }),
        sandbox.put(None, "/new/folder/empty", Content::Bytes("".into())),
    );
    puts.unwrap();
    let seen = sh(&sandbox, "ls repo; repo/link; stat -c '%U %a %F' tool repo/src /new/folder/empty").await;
    assert_eq!(seen, "link\nsrc\nran\nnobody 755 regular file\nnobody 755 directory\nnobody 644 regular empty file\n");
    assert!(sandbox.read(None, "tool", usize::MAX).await.unwrap() == Some(large));
}

async fn a_planted_link_leads_nowhere(lab: &Lab) {
    let sandbox = lab.start().await;
    let plant = "mkdir /tmp/loot; echo mine > /tmp/loot/kept; ln -s /tmp/loot /tests; ln -s /tmp/loot /logs
        ln -s /tmp/loot/kept soft; ln /tmp/loot/kept hard";
    sh(&sandbox, plant).await;
    assert_eq!(sandbox.read(None, "soft", 99).await.unwrap(), None);
    assert_eq!(sandbox.read(None, "/tests/kept", 99).await.unwrap(), None);
    for path in ["/tests/hidden", "soft", "hard"] {
        sandbox.put(None, path, Content::Bytes("hidden\n".into())).await.unwrap();
    }
    sandbox.make_output_folder(&mut shell(""), "/logs").await.unwrap();
    let seen = sh(&sandbox, "cat /tmp/loot/* /tests/hidden; stat -c '%a %F' /logs; ls -A /logs").await;
    assert_eq!(seen, "mine\nhidden\n777 directory\n");
}

async fn a_commands_own_folder_is_closed_to_other_processes(lab: &Lab) {
    for user in ["root", "nobody"] {
        let sandbox = lab.start_with(json!({"user": user})).await;
        let other = "touch ready; until [ -e written ]; do sleep 0.01; done
            for way in /logs/own /proc/*/fd/2?? /proc/*/cwd/../own; do echo other > $way/result; done; touch tried";
        sh(&sandbox, &format!("(set +e; {other}) &")).await;
        until_exists(&sandbox, "ready").await;

        let work = "mkdir -p /logs/own; rm -f /logs/own/*; echo own > /logs/own/new
            python3 -c 'import subprocess as s; s.run([\"mv\", \"/logs/own/new\", \"/logs/own/result\"])'
            touch written; until [ -e tried ]; do sleep 0.01; done";
        let mut command = shell(work);
        let folder = sandbox.make_output_folder(&mut command, "/logs/own").await.unwrap();
        succeeded(sandbox.exec(command).await.unwrap());
        assert_eq!(sandbox.read(None, &format!("{folder}/result"), 99).await.unwrap().unwrap(), b"own\n", "{user}");
    }
}

async fn only_regular_files_are_read(lab: &Lab) {
    let sandbox = lab.start().await;
    sh(&sandbox, "mkfifo fifo; echo 12345 > locked; chmod 000 locked").await;
    for path in ["fifo", "missing", "locked/below", "/tmp", "/", "/dev/zero"] {
        assert_eq!(sandbox.read(None, path, 99).await.unwrap(), None, "{path}");
    }
    assert_eq!(sandbox.read(None, "locked", 3).await.unwrap().unwrap(), b"123");
    assert_eq!(sandbox.read(None, "/bin/env", 4).await.unwrap().unwrap(), b"\x7fELF", "the image's own link");
}

async fn a_bad_path_or_archive_is_refused_and_harms_nothing(lab: &Lab) {
    let sandbox = lab.start().await;
    let escaping = tar_of(|builder| {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..9].copy_from_slice(b"../escape");
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
    });
    let noise = NamedTempFile::new().unwrap();
    std::fs::write(&noise, [7; 2000]).unwrap();
    let results = [
        sandbox.put(None, "/", Content::Bytes("".into())).await,
        sandbox.put(None, "a\0b", Content::Bytes(vec![0; 9 << 20].into())).await,
        sandbox.put(None, &"a".repeat(300), Content::Bytes("".into())).await,
        sandbox.put(None, "repo", Content::Folder(escaping.path().to_path_buf())).await,
        sandbox.put(None, "repo", Content::Folder(noise.path().to_path_buf())).await,
        sandbox.restore(noise.path(), None).await,
    ];
    assert!(results.iter().all(|result| matches!(result, Err(SandboxError::Refused(_)))), "{results:?}");
    sandbox.put(None, "fine", Content::Bytes("fine".into())).await.unwrap();
    assert_eq!(sh(&sandbox, "test ! -e escape; cat fine").await, "fine");
}
